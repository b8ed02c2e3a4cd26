"""Reading files as people save them, with a file and a line in every complaint.

`text` turns a file into text, `tables` reads CSV files and sheets, and `settings` reads the YAML of
policies and project files. Nothing here knows what a case is.
"""
