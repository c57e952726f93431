"""The program that parses one document. It can open no file, so no module here may import late."""
