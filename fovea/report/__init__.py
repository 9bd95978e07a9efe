"""`fovea report`: tables and curves from the folders of runs."""
