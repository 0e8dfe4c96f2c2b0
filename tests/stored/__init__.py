"""Files that earlier versions wrote, in a folder for each commit. They are never made again."""
