"""What is to be fitted: the label-free design, the targets, and what is held out together."""
