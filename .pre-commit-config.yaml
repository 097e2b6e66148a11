# The hooks use the tools in .venv, so constraints.txt is the one place that has their versions.
# clang-tidy takes minutes, and is left to `make lint`.
repos:
  - repo: local
    hooks:
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.[ch]pp$
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^python/
        pass_filenames: false
