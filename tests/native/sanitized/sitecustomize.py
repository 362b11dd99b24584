"""Has each Python that `run` starts, and each of its children, import the sanitized core."""

import importlib.util
import os
import sys


class SanitizedCore:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "aiotensor._base._core":
            return None
        return importlib.util.spec_from_file_location(name, os.environ["SANITIZED_CORE"])


sys.meta_path.insert(0, SanitizedCore)  # before the editable install's finder
