"""Detector images on disk: their order, their formats, and whether they can be the views of a scan."""
