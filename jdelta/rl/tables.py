"""The values in Arrow tables, as Parquet files and Hugging Face datasets have them.

`datasets` could decode them, but its JSON parser reads 0.3 as 0.30000000000000004, and refuses an
integer of more than 64 bits.
"""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

Row = dict[str, Any]


def read_parquet(file: BinaryIO) -> tuple[list[Row], dict[str, Any]]:
    """Reads a Parquet file's rows, and the Arrow type of each column. It raises `ValueError`."""
    try:
        table = parquet.ParquetFile(file).read()
        types = dict(zip(table.schema.names, table.schema.types, strict=True))
        if len(types) < table.num_columns:
            raise ValueError("two of its columns have one name")
        columns = list(map(_values, table.columns))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise ValueError(f"reading it as Parquet failed: {error}") from None
    return [dict(zip(types, values, strict=True)) for values in zip(*columns, strict=True)], types


def column_type(dataset: Any, name: str) -> Any:
    """The Arrow type of a column of a Hugging Face dataset. For any other dataset it is None."""
    schema = getattr(getattr(dataset, "features", None), "arrow_schema", None)
    return schema.field(name).type if schema is not None and name in schema.names else None


def without_padding(value: Any, kind: Any, is_argument: bool = False) -> Any:
    """A prompt of an Arrow type, less the nulls among its tool calls' arguments.

    A struct has every key that any row has, so a call gets a null for each argument of the others.
    In JSON, a null was written as one, and stays.
    """
    if isinstance(value, Mapping) and isinstance(kind, pa.StructType):
        types = {field.name: field.type for field in kind}
        return {
            key: without_padding(x, types.get(key), is_argument or key == "arguments")
            for key, x in value.items()
            if x is not None or not is_argument
        }
    if isinstance(value, list) and _is_list(kind) and kind.value_type.num_fields:
        return [without_padding(x, kind.value_type, is_argument) for x in value]
    return value


def _values(column: pa.ChunkedArray) -> list[Any]:
    """A column's values. They do not depend on which libraries have registered extension types."""
    arrays = (x.storage if isinstance(x, pa.ExtensionArray) else x for x in column.chunks)
    return [_decoded(value, column.type) for array in arrays for value in array.to_pylist()]


def _decoded(value: Any, kind: Any) -> Any:
    """A value as it was written. PyArrow leaves JSON as text, and gives a map as pairs."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(kind, pa.MapType):
        return {key: _decoded(x, kind.item_type) for key, x in value}
    if _is_list(kind) and not pa.types.is_primitive(kind.value_type):
        return [_decoded(x, kind.value_type) for x in value]
    return value


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
