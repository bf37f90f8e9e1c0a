import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if "lightning_fit" in item.nodeid:
            item.add_marker(pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"))
