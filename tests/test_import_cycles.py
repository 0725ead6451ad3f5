"""No source files import each other in a cycle, even lazily or only for type checking."""

import grimp
import networkx


def test_no_import_cycle_between_files():
    graph = grimp.build_graph("anomaly", cache_dir=None)
    imports = networkx.DiGraph(
        {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    )
    assert imports.has_edge("anomaly.stages.train", "anomaly.training.compilation")
    components = networkx.strongly_connected_components(imports)
    assert [sorted(modules) for modules in components if len(modules) > 1] == []
