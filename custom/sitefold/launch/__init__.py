"""Starting, showing and stopping runs, from the machine on which the command is given."""
