"""The column-parallel, row-parallel and vocabulary-parallel layers."""
