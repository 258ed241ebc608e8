"""Package definition. Tool settings are in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

JAX = ">=0.10.2,<0.12.2"  # with 0.12.2, Flax 0.12.12 fails on import
INTEGRATIONS = {
    "hf": ["transformers>=5,<6", "tokenizers>=0.22,<1", "sentencepiece>=0.2"],
    "datasets": ["datasets>=4,!=5.0.0"],  # in which a stream, once resumed, no longer tells its place
    "tfds": ["tensorflow-datasets>=4.9.9", "importlib_resources"],
    "media": ["pillow>=11", "av>=14.1"],
    "harness": ["lm-eval>=0.4.9"],
    "wandb": ["wandb>=0.32"],
    "tensorboard": ["tensorboardX>=2.6"],
    "gcs": ["gcsfs"],
    "prepare": ["datatrove>=0.10,<0.11"],
    "s3": ["s3fs"],
}
# TFDS needs array-record, which has no build for Python 3.15. There it must not keep the others from installing.
EVERYTHING = [
    f"{package}; python_version < '3.15'" if extra == "tfds" else package
    for extra, packages in INTEGRATIONS.items()
    for package in packages
]

setup(
    name="lmc",
    version="0.2.0",
    description="A JAX/Flax trainer for transformer research",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    classifiers=[
        "Development Status :: 4 - Beta",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3 :: Only",
        *(f"Programming Language :: Python :: 3.{minor}" for minor in (11, 12, 13, 14, 15)),
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
    ],
    python_requires=">=3.11",
    packages=[*find_packages(include=["lmc", "lmc.*"]), "lmc.recipes"],
    package_dir={"lmc.recipes": "configs"},
    package_data={"lmc.recipes": ["*.yaml"]},
    entry_points={"console_scripts": ["lmc = lmc.cli.main:run"]},
    install_requires=[
        f"jax{JAX}",
        "flax>=0.12.8,<0.13",
        "flax>=0.12.12; python_version >= '3.12'",  # which can have a JAX that Flax 0.12.8 fails with
        "orbax-checkpoint>=0.12.13,<0.13",
        "optax>=0.2.6,<0.3",
        "absl-py",
        "braceexpand>=0.1.7",
        "chardet>=6,<7",  # 7 takes a short Western text for one of DOS's code pages
        "clevercsv>=0.8.2",
        "etils[epath]>=1.15",
        "fsspec>=2024.6",
        "jaxtyping>=0.3",
        "jinja2>=3.1.6",
        "loky>=3.5",
        "matplotlib>=3.9",
        "ml_dtypes>=0.5,!=0.7.0",  # that release adds 0.7 s to every start
        "numpy>=2",
        "pydantic>=2.7,<3",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.5",
        "scipy>=1.14",
        "xopen>=2.1",
    ],
    extras_require={
        **INTEGRATIONS,
        "cuda": [f"jax[cuda12]{JAX}"],
        # The compiler for GPUs and ptxas, without CUDA's libraries.
        "plan-gpu": [f"jax[cuda12-local]{JAX}", "nvidia-cuda-nvcc-cu12"],
        "ray": ["datatrove>=0.10,<0.11", "ray>=2.40"],
        "tokamax": ["tokamax>=0.0.17"],
        "tpu": [f"jax[tpu]{JAX}"],
        "all": EVERYTHING,
        "dev": [*EVERYTHING, "pytest", "pytest-xdist", "ruff", "mypy", "import-linter", "types-PyYAML"],
        "parity": ["torch==2.13.0", "peft", "trl>=1.21"],
    },
)
