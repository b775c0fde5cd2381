"""Running a notebook in a kernel of this interpreter."""

from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient


def execute(notebook, folder, **options):
    """Fill in the notebook's outputs."""
    # With no folders to search, "python3" means this interpreter, whatever kernels are installed.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, manager, timeout=900, **options)
    client.execute(cwd=str(folder), cleanup_kc=True)
