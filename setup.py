"""Builds the native CPU kernels. Without a C++17 compiler the install goes on, and Baton uses the torch reference."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "baton.kernels.cpu._native",
            sources=sorted(glob("kernels/cpu/src/*.cpp")),
            depends=sorted(glob("kernels/cpu/src/*.h")),
            language="c++",
            # The same bits need the same roundings in every tile, so the compiler may neither fuse nor reorder.
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-fno-fast-math",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fvisibility=hidden",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
