"""The backend, memory budget and progress reporting of one fit, separate from its data."""
