"""Detector images on disk: their order, their formats, and whether they can be the views of a scan."""

from cbct_splat.io.images.hdf5 import file_of as file_of
