"""The scripts are copies by design. These functions find where the copies differ.

A family is a list of script modules. Its changes map a script's name to (its parent's name, the
space-separated definitions that it changes). A trailing "+" means that lines may only be added.
Any other definition that two scripts of a family share must be identical.
"""

import ast
import difflib
import functools
import sys


@functools.cache
def get_definitions(script):
    """Name → source lines, for each function, class, method, constant and flag (as "--name")."""
    lines, definitions = script.SOURCE.decode().splitlines(), {}

    def get_lines(node):
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        return lines[first - 1 : node.end_lineno]

    for node in ast.parse(script.SOURCE).body:
        match node:
            case ast.ClassDef(name="Args"):
                presets = getattr(script, "PRESETS", {})
                for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
                    name = field.target.id
                    values = [f"{key}: {preset.get(name)}" for key, preset in presets.items()]
                    definitions["--" + name.replace("_", "-")] = get_lines(field) + values
            case ast.ClassDef():
                methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
                definitions |= {f"{node.name}.{each.name}": get_lines(each) for each in methods}
                others = [each for each in node.body if each not in methods]
                body = [line for each in others for line in get_lines(each)]
                definitions[node.name] = [lines[node.lineno - 1], *body]
            case (
                ast.FunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                definitions[name] = get_lines(node)
            case ast.If():
                definitions[lines[node.lineno - 1]] = get_lines(node)
    return definitions


def get_flag_help(script):
    """Flag → its trailing comment."""
    flags = {name: lines for name, lines in get_definitions(script).items() if name[:2] == "--"}
    return {
        name: " ".join(line.partition("  # ")[2] for line in lines).strip()
        for name, lines in flags.items()
    }


def format_diff(first, second, name):
    texts = (get_definitions(script)[name] for script in (first, second))
    labels = (f"{script.SCRIPT.name}: {name}" for script in (first, second))
    return "\n".join(difflib.unified_diff(*texts, *labels, lineterm=""))


def find_owner(changes, script_name, name):
    """The script whose version of the definition script_name must have; None for the root's."""
    if script_name not in changes:
        return None
    parent, changed = changes[script_name]
    if name in changed.replace("+", "").split():
        return script_name
    return find_owner(changes, parent, name)


def find_drift(family, changes):
    """A unified diff for each shared definition that differs without an entry in changes."""
    references, diffs = {}, []
    for script in family:
        for name in get_definitions(script):
            key = name, find_owner(changes, script.__name__, name)
            diffs.append(format_diff(references.setdefault(key, script), script, name))
    return list(filter(None, diffs))


def find_inexact_changes(family, changes):
    """A message for each entry of changes that changes nothing, or removes lines despite a "+"."""
    scripts, messages = {script.__name__: script for script in family}, []
    for script_name, (parent_name, changed) in changes.items():
        script, parent = scripts[script_name], scripts[parent_name]
        for entry in changed.split():
            name = entry.removesuffix("+")
            lines, parent_lines = get_definitions(script)[name], get_definitions(parent).get(name)
            remaining = iter(lines)
            if lines == parent_lines:
                messages.append(f"{script_name}: {name} equals that of {parent_name}")
            elif entry.endswith("+") and not all(line in remaining for line in parent_lines):
                messages.append(format_diff(parent, script, name))
    return messages


def find_conflicting_help(family):
    """The flags whose help differs between two scripts."""
    pairs = {pair for script in family for pair in get_flag_help(script).items()}
    flags = [flag for flag, _ in pairs]
    return {flag for flag in flags if flags.count(flag) > 1}


def get_imported_packages(script):
    """Top-level imports outside the standard library; "." stands for a relative import."""
    imported = set()
    for node in ast.walk(ast.parse(script.SOURCE)):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add("." if node.level else node.module.split(".")[0])
    return imported - sys.stdlib_module_names


def find_unused_names(script):
    """The flags and top-level definitions that the script never reads."""
    nodes = ast.walk(ast.parse(script.SOURCE))
    loads = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)]
    attributes = {node.attr for node in loads if isinstance(node, ast.Attribute)}
    variables = {node.id for node in loads if isinstance(node, ast.Name)}
    defined = {name for name in get_definitions(script) if name.isidentifier()}
    return (vars(script.Args()).keys() - attributes) | (defined - variables)
