"""The speculation loop, and what it needs: a model runner, a cache and a drafter interface."""
