"""Wraps the CUDA driver: devices, memory, linking and launching. It knows nothing of formulas.

Importing it loads nothing. The bindings and the driver are loaded when a device is first opened.
"""
