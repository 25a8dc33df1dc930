"""Files of requests in OpenAI's batch format.

`input_file` reads lines, `requests` checks them, `running` sends them along the server's path, and `output_file`
records the answers. The output is all the state that a job has, so a job that is killed at any moment resumes from it.
"""
