"""The MPI libraries that the preload is tested and measured under: how to build for each, and how to launch."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from jobs import Word, peers, run


@dataclass
class Mpi:
    name: str
    # The folder with its mpirun.
    commands: Path
    library: Path
    headers: list[str]
    fortran: list[str]
    options: list[str]
    env: dict[str, str] = field(default_factory=dict)

    @property
    def is_open_mpi(self) -> bool:
        return self.name.startswith("ompi")

    def compile(self, compiler: list[Word], output: Path, *inputs: Word) -> Path:
        folder = self.library.parent
        linking: list[Word] = [self.library, f"-L{folder}", f"-Wl,-rpath,{folder}", "-Wl,--allow-shlib-undefined"]
        run(*compiler, *self.headers, "-o", output, *inputs, *linking)
        return output

    def environment(self, ranks: int) -> dict[str, str]:
        env = self.env | {"PATH": f"{self.commands}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
        if ranks > len(os.sched_getaffinity(0)):
            env |= {"OMPI_MCA_mpi_yield_when_idle": "1", "I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
        return env


def find(work: Path) -> dict[str, Mpi]:
    """Debian's Open MPI and the yardstick's three. Those named `-abi` have the MPI 5 standard ABI."""
    ompi, mpich, intel = (peers() / name for name in ("ompi", "mpich", "intel"))
    debian = work / "debian"
    debian.mkdir()
    (debian / "mpirun").symlink_to("/usr/bin/mpirun.openmpi")
    debians_library = Path(run("mpicc.openmpi", "--showme:libdirs").split()[0]) / "libmpi.so"
    debians_fortran = shlex.split(run("mpifort.openmpi", "--showme"))[1:]
    debians_headers = shlex.split(run("mpicc.openmpi", "--showme:compile"))
    open_mpi = ["--oversubscribe", "--bind-to", "none", "--mca", "btl_tcp_if_include", "lo"]
    ompi_fortran = [f"-I{ompi}/lib", "-lmpi_usempif08", "-lmpi_usempi_ignore_tkr", "-lmpi_mpifh"]
    intel_fortran = [f"-I{intel}/include/mpi/gfortran/12.4.0", "-lmpifort"]
    intel_env = {"I_MPI_ROOT": str(intel), "I_MPI_PIN": "0", "FI_PROVIDER_PATH": f"{intel}/lib", "FI_PROVIDER": "tcp"}
    intel_env |= {"FI_TCP_IFACE": "lo", "I_MPI_SPAWN": "on", "LD_LIBRARY_PATH": f"{intel}/lib"}
    hydra = ["-hosts", "127.0.0.1"]

    def at(home: Path, name: str, library: str, fortran: list[str], options: list[str], env: dict[str, str]) -> Mpi:
        headers = [f"-I{home}/include", *(["-DMPI_ABI"] if name.endswith("-abi") else [])]
        return Mpi(name, home / "bin", home / "lib" / library, headers, fortran, options, env)

    found = [
        Mpi("ompi4", debian, debians_library, debians_headers, debians_fortran, open_mpi),
        at(ompi, "ompi5", "libmpi.so", ompi_fortran, open_mpi, {}),
        at(mpich, "mpich", "libmpi.so", ["-lmpifort"], hydra, {}),
        at(intel, "intel", "libmpi.so.12", intel_fortran, hydra, intel_env),
        at(mpich, "mpich-abi", "libmpi_abi.so", [], hydra, {}),
        at(intel, "intel-abi", "libmpi_abi.so.1", [], hydra, intel_env),
    ]
    return {mpi.name: mpi for mpi in found}
