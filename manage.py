#!/usr/bin/env python3
"""Django's own commands, such as makemigrations and shell. To run Stockade, use `stockade`."""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "console.settings")
    execute_from_command_line(sys.argv)
