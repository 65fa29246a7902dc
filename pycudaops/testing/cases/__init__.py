"""Data and shapes that the declarations of several layers share."""
