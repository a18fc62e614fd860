# Model-written requests for small pieces of Python.
path: bundled:python_tasks
