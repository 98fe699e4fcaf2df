"""Read tables, whose columns may contain numbers, text, categories, dates or vectors."""
