"""Turns a plan into changes to the model, and checks them before it makes any."""
