"""Requests and answers for any front end. Nothing here knows HTTP or a protocol's shapes.

A front end fills in a request from `requests`, has `preparation.prepare` turn it into the core's, and gives the core's
updates to an `answer.Answer`, whose events tell of reasoning, content and tool calls.
"""
