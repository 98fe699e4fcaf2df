"""Dependent rows leak their labels to each other if they are held out one at a time."""
