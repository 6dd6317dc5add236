"""Four small servers for the code reviewer in review.yaml."""

import ast
import subprocess
from pathlib import Path

from toolbus import Server, ToolError

code_analysis, git = Server("code_analysis"), Server("git")
code_review, project = Server("code_review"), Server("project")

DANGEROUS = {"eval", "exec", "os.system", "pickle.loads", "yaml.load"}


def nodes_of(path: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(Path(path).read_bytes())))
    except (OSError, SyntaxError) as error:
        raise ToolError(f"{path} cannot be read as Python: {error}") from None


@code_analysis.tool(read_only=True)
def lint(path: str) -> list[str]:
    """Find style problems in a Python file."""
    found = []
    for node in nodes_of(path):
        if isinstance(node, ast.ExceptHandler) and node.type is None:
            found.append(f"{path}:{node.lineno}: bare except")
        if isinstance(node, ast.FunctionDef) and not ast.get_docstring(node):
            found.append(f"{path}:{node.lineno}: {node.name} has no docstring")
    return found


@code_analysis.tool(read_only=True)
def security_scan(path: str) -> list[str]:
    """Find dangerous calls in a Python file."""
    calls = [(node.lineno, ast.unparse(node.func)) for node in nodes_of(path) if isinstance(node, ast.Call)]
    return [f"{path}:{line}: {name} can run untrusted input" for line, name in calls if name in DANGEROUS]


@git.tool(read_only=True)
def diff(path: str) -> str:
    """The uncommitted changes to a file."""
    file = Path(path).absolute()
    done = subprocess.run(["git", "-C", file.parent, "diff", "HEAD", "--", file], capture_output=True, text=True)
    if done.returncode:
        raise ToolError(done.stderr.partition("\n")[0])
    return done.stdout or "No changes."


@code_review.prompt
def standard() -> str:
    """How to review a change."""
    return "Review the change. List its problems, the worst first, each with its line and a fix."


@project.resource("project://style-guide")
def style_guide() -> str:
    """How this project writes code."""
    return "Every function has a docstring. Catch only the exceptions that you can handle."


@project.resource("project://security-policy")
def security_policy() -> str:
    """What this project never does."""
    return "Never evaluate or unpickle input, and never build a shell command from it."
