"""A contract for import-linter, whose wildcards cannot say "starts with an underscore"."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """`a.b._c`, and all under it, may be imported only from within `a.b`."""

    def check(self, graph, verbose):
        found = [
            f"{importer} -> {module}"
            for module in sorted(graph.modules)
            for importer in sorted(graph.find_modules_that_directly_import(module))
            if "._" in module and not f"{importer}.".startswith(module.rpartition("._")[0] + ".")
        ]
        return ContractCheck(kept=not found, metadata={"imports": found})

    def render_broken_contract(self, check):
        for line in check.metadata["imports"]:
            output.print_error(line)
