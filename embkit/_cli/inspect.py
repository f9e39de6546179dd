"""What a checkpoint holds."""

from .files import Folder


def inspect(folder: Folder) -> None:
    """Show a checkpoint's tables, size and schema."""
    from .._checkpoint.manifest import Manifests, merged
    from .._data.schema import Schema

    saves = Manifests(folder).saves()
    content = merged(saves)
    print(f"{'table':<24}{'keys':>14}{'width':>7}  {'dtype':<10}{'bytes':>14}")
    for name, table in content["tables"].items():
        vectors = table["fields"]["vectors"]
        size = sum(segment["bytes"] for segment in table["segments"])
        print(
            f"{name!r:<24}{table['keys']:>14,}{vectors['width']:>7}  "
            f"{vectors['dtype']:<10}{size:>14,}"
        )
    dense_size = sum(segment["bytes"] for segment in content["dense"]["segments"])
    print(f"dense state: {dense_size:,} bytes")
    print(f"optimisers: {[each['class'] for each in content['optimizers']]}")
    print(f"deltas: {len(saves) - 1}")
    metadata = saves[0]["metadata"]
    if isinstance(metadata, dict) and metadata.get("schema"):
        print(f"model: {metadata.get('model')}")
        print(f"schema: {Schema.from_dict(metadata['schema'])._roles()}")
