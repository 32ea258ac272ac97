"""The elementary functions of float32 and float64 vectors, within 4 ulp.

A lane's result depends on neither its neighbours nor their number.
"""
