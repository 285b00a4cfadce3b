"""Readers that list the labelled images of each kind of data source."""
