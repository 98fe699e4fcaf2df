"""The pipeline and its methods. Start reading at ``method.py``."""
