"""The decoding and splitting rules under which runs and tickets of format 1 were stored.

They reproduce those runs' fingerprints and those tickets' test images, so no result may change.
"""
