//! A package server.
