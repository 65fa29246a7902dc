"""Finds the packages. The kernels in cuda/ ship as `pycudaops._cuda`, which setup.cfg has no way to discover."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["pycudaops", "pycudaops.*"], exclude=["*.__pycache__"]),
        "pycudaops._cuda",
        *(f"pycudaops._cuda.{folder}" for folder in find_namespace_packages("cuda")),
    ],
    package_dir={"pycudaops": "pycudaops", "pycudaops._cuda": "cuda"},
)
