"""Reads data for an existing ticket, and keeps its training images out of val and test."""
