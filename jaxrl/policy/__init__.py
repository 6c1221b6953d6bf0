"""A trained policy: loading it, acting, evaluating, filming and exporting."""
