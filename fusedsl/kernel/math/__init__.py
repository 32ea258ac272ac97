"""Elementary functions, written once in the IR's own operations for any back end that lacks one.

Each is within 4 ulp, and a lane's result depends on neither its neighbours nor their number.
"""
