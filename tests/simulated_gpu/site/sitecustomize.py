"""Python runs this first in every process on the simulated GPU. It installs the simulator once PyTorch is imported."""

import importlib.util
import sys


class AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # the caller may only be asking whether PyTorch exists
        load = spec.loader.exec_module

        def load_and_install(module):
            sys.meta_path.remove(self)
            load(module)
            importlib.import_module("tests.simulated_gpu").install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
