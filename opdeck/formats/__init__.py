"""Reads and writes models' files, with one module for each format."""

from ._float import FloatCheckpoint as FloatCheckpoint
from ._float import find_file as find_file
from ._version1 import FILE_NAME as FILE_NAME
from ._version1 import SavedModel as SavedModel
from ._version1 import save_model as save_model
from ._version1 import stored_tensors as stored_tensors
