"""The named optimizers, a file for each family. They only compose the other packages."""
