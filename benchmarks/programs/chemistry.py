"""PySCF. Its production solvers call their own BLAS from C, and the others call NumPy."""

WATER = "O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587"


def _mean_field(basis, kind="RHF"):
    from pyscf import gto, scf

    return getattr(scf, kind)(gto.M(atom=WATER, basis=basis, verbose=0)).run()


def ccsd(device):
    """The energy of water in the cc-pVTZ basis."""
    from pyscf import cc

    field = _mean_field("cc-pvtz")
    return lambda: cc.CCSD(field).run().e_corr


def spin_orbital_ccsd(device):
    """The same with spin orbitals, in the cc-pVDZ basis."""
    from pyscf import cc

    field = _mean_field("cc-pvdz", "GHF")
    return lambda: cc.GCCSD(field).run().e_corr


def ccsd_triples(device):
    """The perturbative triples of that, as PySCF's reference implementation computes them."""
    from pyscf import cc
    from pyscf.cc import gccsd_t_slow

    solved = cc.GCCSD(_mean_field("6-31g*", "GHF")).run()
    integrals = solved.ao2mo()
    return lambda: gccsd_t_slow.kernel(solved, integrals)
