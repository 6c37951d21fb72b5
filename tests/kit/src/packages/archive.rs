//! Packs a few small files as package managers expect them.

use std::{fs, process::Command};

pub fn tar_gz(folder: &str, files: &[(&str, &str)]) -> Vec<u8> {
    let root = tempfile::tempdir().unwrap();
    for (path, content) in files {
        let path = root.path().join(folder).join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let tar = Command::new("tar").args(["-czf", "-", folder]).current_dir(&root).output().unwrap();
    assert!(tar.status.success(), "{tar:?}");
    tar.stdout
}

/// Uncompressed, and with no entries for folders, which would change a Go module's hash.
pub fn zip(prefix: &str, files: &[(&str, &str)]) -> Vec<u8> {
    let (mut entries, mut directory) = (Vec::new(), Vec::new());
    for (path, content) in files {
        let name = format!("{prefix}{path}");
        let size = (content.len() as u32).to_le_bytes();
        // Version 2.0, no flags, stored, dated 1980-01-01.
        let header = [
            &[20, 0, 0, 0, 0, 0, 0, 0, 0x21, 0][..],
            &crc32(content.as_bytes()).to_le_bytes(),
            &size,
            &size,
            &(name.len() as u32).to_le_bytes(),
        ]
        .concat();
        let offset = (entries.len() as u32).to_le_bytes();
        directory.extend([b"PK\x01\x02\x14\0", &header[..], &[0; 10], &offset, name.as_bytes()].concat());
        entries.extend([b"PK\x03\x04", &header[..], name.as_bytes(), content.as_bytes()].concat());
    }
    let count = (files.len() as u16).to_le_bytes();
    let [size, offset] = [&directory, &entries].map(|part| (part.len() as u32).to_le_bytes());
    [&entries[..], &directory, b"PK\x05\x06\0\0\0\0", &count, &count, &size, &offset, &[0; 2]].concat()
}

fn crc32(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}
