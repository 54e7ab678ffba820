"""A PyTorch extension of one correct kernel, built as users build theirs."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="mirror",
    ext_modules=[CUDAExtension("mirror", ["mirror.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
