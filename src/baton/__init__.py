"""Baton, a pipeline-parallel LLM server that splits prefill from decode.

In a checkout, the subpackages beside this file are links to the top-level folders. This file makes `baton` a regular
package, which Python prefers to any mere folder of that name on its path, such as a checkout at ~/baton.
"""

__version__ = "0.3.0"
