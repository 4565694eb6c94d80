"""The facts about model families that cannot be found by checking a model.

Every `Family` in a module of this package is discovered, so a new family is one short file.
"""
