"""Settings for tests that run Django in the test process. They never touch a real data folder."""

import atexit
import os
import shutil
import tempfile

os.environ["STOCKADE_DATA"] = _data = tempfile.mkdtemp(prefix="stockade-test-")
atexit.register(shutil.rmtree, _data, ignore_errors=True)

from console.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# pytest-django leaves only Django's own SQLite backend in memory when it runs several workers.
DATABASES["default"]["TEST"] = {"NAME": ":memory:"}  # noqa: F405
