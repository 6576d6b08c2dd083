"""Builds the native CPU kernels. Without a C++17 compiler the install goes on, and Baton uses the torch reference."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """setuptools compiles an extension's files one after another, and each instruction set takes half a minute."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_at_once(sources: list[str], **settings: Any) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda source: compile_files([source], **settings)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extensions()


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            "baton.kernels.cpu._native",
            sources=sorted(glob("kernels/cpu/src/*.cpp")),
            depends=sorted(glob("kernels/cpu/src/*.h")),
            language="c++",
            # The same bits need the same roundings in every tile, so the compiler may neither fuse nor reorder.
            extra_compile_args=[
                "-std=c++17",
                *([] if "-O0" in os.environ.get("CXXFLAGS", "").split() else ["-O3"]),  # -O0 builds in seconds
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
