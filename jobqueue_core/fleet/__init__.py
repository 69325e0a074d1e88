"""The pure decisions. Events and the time go in, actions come out; nothing here does I/O.

A job's way through `Phase`, and who moves it:

    Intake     submits, and finds what a silent submit left      -> QUEUED
    Lifecycle  follows marks, workers and polls                  -> STARTING, WORKING, DYING
               judges each death                                 -> ENDED, CANCELLING
               watches each deadline                             -> EXPIRING, DRAINING
    Fleet      holds the count at the target                     -> DRAINING, LEAVING, CANCELLING
    Disposal   cancels until the scheduler agrees                -> ENDED
"""
