"""Merges launches, so that their cost is paid less often. It works on finished Programs.

schedule.py   chooses the launches that share a launch, which are then its members
indices.py    finds the launches that compute addresses, which must stay cheap to run
placement.py  deals the members to core groups, and estimates their time together
workload.py   estimates what one Program asks of a core group
linking.py    joins the members' Programs into one
"""
