"""Folders of images, labelled by class folders, a table or masks. Start reading at `folder.py`."""
