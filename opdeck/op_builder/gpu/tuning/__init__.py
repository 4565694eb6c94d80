"""Lets the device choose among a kernel's configurations, once for each class of shapes."""
