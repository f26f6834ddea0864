"""Makes an environment with conda-forge's CPU build of PyTorch, in the folder that is given.

It needs only py-rattler, so no conda has to be installed. OpenBLAS is far smaller than MKL.
"""

import asyncio
import sys

import rattler


async def main(folder):
    wanted = ["pytorch-cpu", "nomkl", "python=3.12", "pip"]
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], wanted, virtual_packages=machine)
    print(f"PyTorch from conda-forge: {sum(each.size for each in records) / 1e6:.0f} MB")
    await rattler.install(records, folder, show_progress=False)


asyncio.run(main(sys.argv[1]))
